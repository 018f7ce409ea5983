from support.federation import build_totals_analysis


def test_per_site_output_requires_site_estimates(federation):
    for site in ("berlin", "lyon"):
        federation.add_site(site, [(id, 10) for id in range(6)], allow_exact=True)
    federation.wait_until_online()
    analysis = build_totals_analysis(privacy="exact", call="local")
    assert federation.run(analysis).status == "failed"
    for site in federation.sites:
        federation.update_config(site, site_estimates=True)
        federation.restart(site)
    assert federation.run(analysis).result["totals"] == [{"berlin": 60, "lyon": 60}]
