"""A dishonest hub against three real nodes with `noise_by: sites` and mutually confirmed keys."""

import math

import numpy as np
import pytest
from msgspec.structs import replace
from scipy import stats

from support.dishonest_hub import DishonestHub
from support.federation import PRIVATE, build_mean_analysis, build_totals_analysis
from wardstar.api.node_messages import Assignment
from wardstar.engine.validation import compute_analysis_digest
from wardstar.errors import RefusalCode
from wardstar.privacy.accounting import PrivacyFilter
from wardstar.privacy.keys import Identity, KeyRotation, compute_fingerprint, generate_exchange_secret
from wardstar.privacy.layouts import Rows
from wardstar.spec.analysis import Study

WIDTH = 4000
ARGUMENT = {"column": "age", "shift": 0, "width": WIDTH}
LAYOUT = Rows(WIDTH, clip=100)
TOTAL_RHO = PrivacyFilter.from_budget(**PRIVATE).rho


@pytest.fixture(scope="module")
def shared_hub(tmp_path_factory):
    with DishonestHub(tmp_path_factory.mktemp("dishonest")) as hub:
        for site in ("berlin", "lyon", "porto"):
            hub.add_site(site, [(n, 50) for n in range(1000)], noise_by="sites", allow_exact=True)
        for site in hub.sites:
            for peer in set(hub.sites) - {site}:
                hub.open_node(site).peers.confirm_key(
                    "steward", peer, compute_fingerprint(hub.open_node(peer).credentials.identity.public_key)
                )
        yield hub


@pytest.fixture
def hub(shared_hub):
    shared_hub.analyses.clear()
    shared_hub.studies.clear()
    return shared_hub


@pytest.fixture
def approved_id(hub):
    hub.approve_request(analysis_id := hub.assign_analysis(build_totals_analysis() | {"dropouts": 2}))
    return analysis_id


def decode_int64(answer):
    return np.frombuffer(answer, "<i8")


def is_uniformly_random(total):
    return total[-1] != 0 and stats.chisquare(np.bincount(total.view(np.uint8))).pvalue > 1e-6


def get_spent(hub, id, site="berlin"):
    return hub.open_node(site).request_repository.find(id).spent


def test_honest_round_reveals_only_the_noisy_sum(hub, approved_id):
    message = hub.build_round_message(approved_id, ARGUMENT)
    shares = [decode_int64(hub.send_round_message(site, approved_id, message)) for site in hub.sites]
    assert all(is_uniformly_random(part) for part in (*shares, shares[0] + shares[1]))
    total = sum(shares)[:-1] / message.request.choose_encoding(LAYOUT).scale
    sigma = 100 / math.sqrt(2 * 0.01) * math.sqrt(3 / 2)
    assert abs(total[0] - 150_000) < 6 * sigma
    assert total[1:].std() == pytest.approx(sigma, rel=0.06)


@pytest.mark.parametrize("difference", [{"shift": 1}, {"privacy_parameter": 0.011}, {"colluders": 2}, {"attempt": 1}])
def test_masks_do_not_cancel_for_inconsistent_requests(hub, approved_id, difference):
    differing_message = (
        hub.build_round_message(approved_id, ARGUMENT | difference)
        if "shift" in difference
        else hub.build_round_message(approved_id, ARGUMENT, **difference)
    )
    messages = [
        hub.build_round_message(approved_id, ARGUMENT),
        hub.build_round_message(approved_id, ARGUMENT),
        differing_message,
    ]
    assert is_uniformly_random(
        sum(
            decode_int64(hub.send_round_message(site, approved_id, message))
            for site, message in zip(hub.sites, messages, strict=True)
        )
    )


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"privacy_parameter": TOTAL_RHO * 1.001}, RefusalCode.OVER_BUDGET),
        ({"privacy_parameter": None}, RefusalCode.BAD_REQUEST),
        ({"privacy_parameter": -1.0}, RefusalCode.BAD_REQUEST),
        ({"privacy_parameter": 0.0}, RefusalCode.BAD_REQUEST),
        ({"privacy_parameter": math.nan}, RefusalCode.BAD_REQUEST),
        ({"privacy_parameter": math.inf}, RefusalCode.BAD_REQUEST),
        ({"privacy_parameter": 1e308, "sample_rate": 0.5}, RefusalCode.OVER_BUDGET),
        ({"sample_rate": math.nan}, RefusalCode.BAD_REQUEST),
        ({"attempt": 3}, RefusalCode.BAD_REQUEST),
        ({"colluders": None}, RefusalCode.NEEDS_SITE_NOISE),
        ({"colluders": 0}, RefusalCode.NEEDS_SITE_NOISE),
        ({"colluders": 3}, RefusalCode.BAD_REQUEST),
        ({"call": "select"}, RefusalCode.NEEDS_SITE_NOISE),
        ({"call": "gather"}, RefusalCode.NEEDS_SITE_NOISE),
        ({"call": "local"}, RefusalCode.UNSUPPORTED),
        ({"call": "local", "step": "own_total/1", "sample_rate": 0.01}, RefusalCode.BAD_REQUEST),
        ({"step": "private_survey/1"}, RefusalCode.UNSUPPORTED),
    ],
    ids=str,
)
def test_hub_cannot_lower_the_noise_or_the_charge(hub, approved_id, overrides, reason):
    assert (
        hub.send_round_message("berlin", approved_id, hub.build_round_message(approved_id, ARGUMENT, **overrides))
        == reason
    )
    assert not get_spent(hub, approved_id)


def test_a_replayed_round_gets_the_stored_bytes_even_after_a_crash(hub, approved_id):
    message = hub.build_round_message(approved_id, ARGUMENT)
    first, charged = hub.send_round_message("berlin", approved_id, message), get_spent(hub, approved_id)
    assert hub.send_round_message("berlin", approved_id, message) == first
    hub.restart("berlin")
    # Replace the queue, so that the killed node's last poll cannot consume the next message.
    hub.round_messages["berlin", approved_id] = type(hub.round_messages["berlin", approved_id])()
    assert hub.send_round_message("berlin", approved_id, message) == first
    assert get_spent(hub, approved_id) == charged > 0
    assert (
        hub.send_round_message("berlin", approved_id, hub.build_round_message(approved_id, ARGUMENT | {"shift": 1}))
        == RefusalCode.BAD_REQUEST
    )


def test_a_large_answer_is_never_overwritten_before_the_next_is_recorded(hub, approved_id):
    directory, answers = hub.open_node("berlin").directory / "answers" / approved_id, []
    for round, width in enumerate([40_000, 30_000, 20_000], 1):
        message = hub.build_round_message(
            approved_id, ARGUMENT | {"width": width}, round=round, privacy_parameter=0.001
        )
        answers.append(hub.send_round_message("berlin", approved_id, message))
        assert hub.send_round_message("berlin", approved_id, message) == answers[-1]
        assert {path.read_bytes() for path in directory.iterdir() if path.name in ("even", "odd")} == set(answers[-2:])
    (directory / "even").write_bytes(answers[-1][:-8] + bytes(8))
    assert hub.send_round_message("berlin", approved_id, message) == RefusalCode.ANSWER_GONE


def test_new_attempts_are_charged_until_the_reservation_is_exhausted(hub, approved_id):
    answers = [
        hub.send_round_message("berlin", approved_id, hub.build_round_message(approved_id, ARGUMENT, attempt=attempt))
        for attempt in range(3)
    ]
    assert answers[2] == RefusalCode.OVER_BUDGET
    assert get_spent(hub, approved_id) == pytest.approx(2 * 0.01 * 4)


def test_an_analysis_that_has_ended_cannot_be_offered_again(hub, approved_id):
    hub.send_round_message("berlin", approved_id, hub.build_round_message(approved_id, ARGUMENT))
    assignment = hub.analyses.pop(approved_id)
    hub.wait_for_state("berlin", approved_id, "ended")
    hub.analyses[approved_id] = assignment
    hub.wait_until(lambda: hub.statuses["berlin", approved_id].state == "refused", "the refusal")
    assert hub.open_node("berlin").request_repository.find(approved_id).exchange_secret is None


def test_smaller_site_set_is_refused_or_gets_full_noise_from_each_site(hub, approved_id):
    berlin, lyon, porto = hub.build_round_message(approved_id, ARGUMENT).request.public_keys
    two_site_message = hub.build_round_message(approved_id, ARGUMENT, public_keys=(berlin, lyon))
    assert (
        hub.send_round_message(
            "porto", approved_id, hub.build_round_message(approved_id, ARGUMENT, public_keys=(porto,), colluders=0)
        )
        == RefusalCode.TOO_FEW_SITES
    )
    total = (
        sum(decode_int64(hub.send_round_message(site, approved_id, two_site_message)) for site in ("berlin", "lyon"))
        / two_site_message.request.choose_encoding(LAYOUT).scale
    )
    assert total[1:-1].std() == pytest.approx(100 / math.sqrt(2 * 0.01) * math.sqrt(2), rel=0.06)


@pytest.mark.parametrize("swap", ["identity", "exchange key", "forged lineage", "old ticket", "twice"])
def test_hub_cannot_substitute_a_key(hub, approved_id, swap):
    berlin, lyon, porto = hub.build_round_message(approved_id, ARGUMENT).request.public_keys
    impostor, digest = Identity.generate(), compute_analysis_digest(approved_id, hub.analyses[approved_id].text)
    forged_key = impostor.sign_exchange_key("lyon", digest, generate_exchange_secret())
    swapped = {
        "identity": forged_key,
        "exchange key": replace(lyon, exchange=forged_key.exchange),
        "forged lineage": replace(
            forged_key, lineage=(KeyRotation(lyon.identity, impostor.sign_statement("successor", forged_key.identity)),)
        ),
        "old ticket": hub.open_node("lyon").credentials.identity.sign_exchange_key(
            "lyon", b"another analysis", generate_exchange_secret()
        ),
        "twice": porto,
    }[swap]
    reason = hub.send_round_message(
        "berlin", approved_id, hub.build_round_message(approved_id, ARGUMENT, public_keys=(berlin, swapped, porto))
    )
    assert reason == (RefusalCode.BAD_REQUEST if swap == "twice" else RefusalCode.UNTRUSTED_KEY)


def test_fabricated_sites_all_count_as_colluders(hub):
    hub.approve_request(
        id := hub.assign_analysis(build_totals_analysis() | {"sites": [*hub.sites, "ghost-1", "ghost-2"]})
    )
    digest = compute_analysis_digest(id, hub.analyses[id].text)
    fake_keys = [
        Identity.generate().sign_exchange_key(f"ghost-{n}", digest, generate_exchange_secret()) for n in (1, 2)
    ]
    message = hub.build_round_message(
        id, ARGUMENT, public_keys=(hub.wait_for_status("berlin", id).participant.public_key, *fake_keys)
    )
    assert hub.send_round_message("berlin", id, message) == RefusalCode.NEEDS_SITE_NOISE


def test_fabricated_site_counts_in_addition_to_the_configured_colluders(hub):
    hub.approve_request(id := hub.assign_analysis(build_totals_analysis() | {"sites": [*hub.sites, "ghost"]}))
    fake_key = Identity.generate().sign_exchange_key(
        "ghost", compute_analysis_digest(id, hub.analyses[id].text), generate_exchange_secret()
    )
    berlin, lyon, _ = hub.build_round_message(id, ARGUMENT).request.public_keys
    assert (
        hub.send_round_message(
            "berlin", id, hub.build_round_message(id, ARGUMENT, public_keys=(berlin, lyon, fake_key))
        )
        == RefusalCode.NEEDS_SITE_NOISE
    )


@pytest.mark.parametrize("overrides", [{}, {"sample_rate": 0.001}, {"round": 2}], ids=str)
def test_an_exact_mean_is_one_sum_over_all_patients(hub, overrides):
    hub.approve_request(id := hub.assign_analysis(build_mean_analysis(privacy="exact")))
    answer = hub.send_round_message(
        "berlin",
        id,
        hub.build_round_message(
            id, {"params": {"column": "age"}}, step="exact_survey/1", privacy_parameter=None, **overrides
        ),
    )
    assert (answer == RefusalCode.BAD_REQUEST) if overrides else isinstance(answer, bytes)


def test_hub_cannot_change_an_approved_analysis(hub, approved_id):
    hub.wait_for_status("berlin", approved_id)
    hub.analyses[approved_id] = replace(
        hub.analyses[approved_id], text=hub.analyses[approved_id].text.replace('"epsilon":1.0', '"epsilon":5.0')
    )
    assert (
        hub.send_round_message("berlin", approved_id, hub.build_round_message(approved_id, ARGUMENT))
        == RefusalCode.BAD_REQUEST
    )


def test_hub_cannot_exceed_the_scope_or_budget_of_a_study(hub):
    specification = Study(
        purpose="p",
        ethics="e",
        expires="2099-01-01",
        dataset="patients",
        sites=hub.sites,
        columns=["age"],
        privacy=PRIVATE,
    )
    hub.studies["study"] = Assignment("study", "researcher", specification.model_dump_json())
    hub.approve_request("study")
    in_scope = build_totals_analysis() | {"study": "study"}
    out_of_scope_ids = [
        hub.assign_analysis(in_scope, requester="stranger"),
        hub.assign_analysis(in_scope | {"where": {"id": 1}}),
    ]
    assert [hub.wait_for_status("berlin", id).reason for id in out_of_scope_ids] == [RefusalCode.OUTSIDE_STUDY] * 2
    parallel_ids = [hub.assign_analysis(in_scope) for _ in range(5)]
    assert sorted(hub.wait_for_status("berlin", id).state for id in parallel_ids) == ["ready", *["refused"] * 4]


def test_hub_cannot_overspend_with_parallel_analyses(hub):
    """This must run last, as it exhausts the budget. Each analysis costs 41% and fits when it is approved."""
    large = {"epsilon": 6, "delta": 1e-6}
    ids = [hub.assign_analysis(build_totals_analysis(privacy=large)) for _ in range(6)]
    for id in ids:
        hub.wait_for_state("berlin", id, "pending")
    hub.kill("berlin")
    for id in ids:
        hub.approve_request(id, ["berlin"])
    hub.restart("berlin")
    ready = [id for id in ids if hub.wait_for_status("berlin", id).state == "ready"]
    assert len(ready) == 2

    for id in ready:
        hub.approve_request(id, ["lyon", "porto"])
        assert isinstance(
            hub.send_round_message(
                "berlin",
                id,
                hub.build_round_message(id, ARGUMENT, privacy_parameter=PrivacyFilter.from_budget(**large).rho),
            ),
            bytes,
        )
    ledger = hub.open_node("berlin").ledger
    assert 0.8 * ledger.limit < ledger.spent <= ledger.limit
