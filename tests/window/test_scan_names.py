"""The short names in the list of scans."""

from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from mpg_annotator.model.view.scan_names import shorten_scan_names

words = st.sampled_from(["north", "survey_2026", "12", "13", "classified", "a-b", "…"])
paths = st.builds(Path, words, st.lists(words, min_size=1, max_size=6).map("_".join))


def test_short_names_keep_the_words_that_differ():
    expected = {
        "a/USGS_LPC_4410_Statewide_Phase2_2017_7730_colorized.laz": "…4410…7730_colorized.laz",
        "a/USGS_LPC_4410_Statewide_Phase2_2017_7740_colorized.laz": "…4410…7740_colorized.laz",
        "a/USGS_LPC_4420_Statewide_Phase2_2017_7730_colorized.laz": "…4420…7730_colorized.laz",
        "east/scan.e57": "east/scan.e57",
        "west/scan.e57": "west/scan.e57",
    }
    assert list(shorten_scan_names(list(map(Path, expected))).values()) == list(expected.values())


@given(st.sets(paths, max_size=12))
def test_different_scans_get_different_names(scan_paths):
    assert len(set(shorten_scan_names(scan_paths).values())) == len(scan_paths)
