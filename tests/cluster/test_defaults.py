from ds_xpu.launch.defaults import given, provide


def test_what_the_site_set_wins(environ):
    environ["CCL_KVS_IFACE"] = "hsn0"
    provide({"CCL_KVS_IFACE": "lo", "CCL_LOCAL_RANK": "1"})
    assert (environ["CCL_KVS_IFACE"], environ["CCL_LOCAL_RANK"]) == ("hsn0", "1")
    assert "CCL_KVS_IFACE" in given()
    assert "CCL_LOCAL_RANK" not in given()


def test_earlier_defaults_give_way_but_a_scripts_change_stands(environ):
    provide({"CCL_LOCAL_RANK": "0", "CCL_KVS_IFACE": "lo", "CCL_ATL_TRANSPORT": "ofi"})
    environ["CCL_ATL_TRANSPORT"] = "mpi"
    provide({"CCL_LOCAL_RANK": "3", "CCL_ATL_TRANSPORT": "ofi"})
    assert {name: text for name, text in environ.items() if name.startswith("CCL_")} == {
        "CCL_LOCAL_RANK": "3",
        "CCL_ATL_TRANSPORT": "mpi",
    }
