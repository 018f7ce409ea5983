import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wardstar.sandbox.channel import read_message, write_message


@given(st.lists(st.binary(), min_size=1), st.data())
def test_truncated_stream_yields_only_complete_messages(messages, data):
    sent, end_offsets = io.BytesIO(), []
    for message in messages:
        write_message(sent, message)
        end_offsets.append(sent.tell())
    truncation_offset = data.draw(st.sampled_from(end_offsets) | st.integers(0, end_offsets[-1]))
    received = io.BytesIO(sent.getvalue()[:truncation_offset])
    complete_count = sum(end <= truncation_offset for end in end_offsets)
    assert [read_message(received) for _ in range(complete_count)] == messages[:complete_count]
    with pytest.raises(EOFError):
        read_message(received)
