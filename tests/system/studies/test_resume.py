import pytest

from support.study_factories import STUDY, generate_patients, split_by_site
from wardstar import run_study
from wardstar.errors import InvalidInputError


class StudyInterruptedError(Exception):
    pass


@pytest.mark.parametrize("privacy", [STUDY["privacy"], "exact"], ids=["private", "exact"])
def test_study_on_real_nodes_resumes_after_interruption(federation, privacy, tmp_path):
    for name, site in zip(("berlin", "lyon"), split_by_site(frame := generate_patients(3000)), strict=True):
        federation.add_site(name, site.itertuples(index=False), ",".join(frame), allow_exact=True)
    federation.wait_until_online()
    study, needed_approval = STUDY | {"privacy": privacy}, {}

    def approve_and_wait(study_id, name, analysis_id):
        federation.approve_request(study_id)
        if name not in needed_approval:
            record = federation.wait_for_state("berlin", analysis_id, "pending", "ready", "ended")
            needed_approval[name] = federation.open_node("berlin").request_repository.find(record.id).state == "pending"
            if name == "balance":
                raise StudyInterruptedError(study_id)
        federation.approve_request(analysis_id)
        return federation.client.wait(analysis_id)

    with pytest.raises(StudyInterruptedError) as stopped:
        run_study(federation.client, study, wait=approve_and_wait)
    (study_id,) = stopped.value.args
    for change in ({"where": {"age": {"above": 50}}}, {"rows_per_patient": 1}):
        with pytest.raises(InvalidInputError, match="ran a different analysis"):
            run_study(federation.client, study | change, resume=study_id, wait=approve_and_wait)
    outcome = run_study(federation.client, study, resume=study_id, wait=approve_and_wait, out=tmp_path / "out")
    assert (outcome.status, len(federation.client.analyses())) == ("completed", 3)
    assert needed_approval == {"propensity": False, "balance": privacy == "exact", "effect": privacy == "exact"}
    assert outcome.analyses["effect"].result["coefficients"]["treated[1]"]["estimate"] == pytest.approx(-0.35, abs=0.4)
    assert federation.client.studies()[0].status == "closed"
    assert "Does the treatment lengthen life?" in (tmp_path / "out/report.html").read_text()
