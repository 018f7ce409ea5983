from support import requirements


def test_kaplan_meier_on_two_nodes_produces_report(federation, tmp_path):
    rows = [(id, 3 * id, id % 4 > 0, ("usual", "new")[id % 2]) for id in range(1, 360)]
    for site in ("berlin", "lyon"):
        federation.add_site(site, [(id, days, int(died), arm) for id, days, died, arm in rows], "id,days,died,arm")
    federation.wait_until_online()
    outcome = federation.run(requirements.REPOSITORY_ROOT / "examples/kaplan_meier.yaml")
    assert 250 < outcome.result["curves"]["new"]["median"]["estimate"] < 850
    federation.client.save(outcome, tmp_path / "out")
    report = (tmp_path / "out/report.html").read_text()
    assert all(text in report for text in (outcome.id, "<svg", "Site lyon", "snapshot taken"))
    assert (tmp_path / "out/survival.csv").read_text().startswith('"group","time","at_risk"')
