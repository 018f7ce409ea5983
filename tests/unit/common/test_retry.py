"""Backoff policies and retry loops."""

from itertools import islice
from unittest.mock import Mock

import pytest

from wardstar.retry import Backoff, call_with_retry, run_periodically


def test_backoff_grows_to_its_maximum_and_each_iterator_starts_anew():
    backoff = Backoff(1, max_seconds=10, factor=3)
    assert list(islice(backoff, 5)) == list(islice(backoff, 5)) == [1, 3, 9, 10, 10]


def test_jitter_only_shortens_delays():
    delays = set(islice(Backoff(8, factor=1, jitter=0.25), 100))
    assert len(delays) > 1 and min(delays) >= 6 and max(delays) <= 8


def test_call_with_retry_returns_the_first_result(sleep_calls):
    assert call_with_retry(Mock(side_effect=[OSError, OSError, 7]), Backoff(1), lambda error: True) == 7
    assert sleep_calls == [1, 2]


@pytest.mark.parametrize(("error_type", "expected_delays"), [(OSError, [0.2, 1]), (ValueError, [])])
def test_call_with_retry_raises_the_last_or_a_permanent_error(sleep_calls, error_type, expected_delays):
    with pytest.raises(error_type):
        call_with_retry(Mock(side_effect=error_type), (0.2, 1), lambda error: isinstance(error, OSError))
    assert sleep_calls == expected_delays


def test_run_periodically_backs_off_until_the_task_succeeds():
    stop_event, causes = Mock(wait=Mock(side_effect=[False] * 4 + [True])), []
    task = Mock(side_effect=[OSError("disk full"), TimeoutError, None, OSError])
    run_periodically(task, 1, causes.append, initial_delay_seconds=3, backoff=Backoff(5), stop_event=stop_event)
    assert [call.args[0] for call in stop_event.wait.call_args_list] == [3, 5, 10, 1, 5]
    assert causes == ["disk full", "TimeoutError", "OSError"]


def test_run_periodically_raises_an_unlisted_error():
    with pytest.raises(KeyError):
        run_periodically(Mock(side_effect=KeyError), 1, print, errors=(OSError,))
