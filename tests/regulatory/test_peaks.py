import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simvi_mo import InputError
from simvi_mo.regulatory.peaks import contig_key, locate_peaks

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
contigs = st.one_of(
    st.sampled_from(["chr1", "1", "X", "chrUn_KI270742v1", "chr1_KI270706v1_random", "HLA-A-01", "scaffold_12_7"]),
    st.from_regex(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,12}", fullmatch=True),
)
spellings = st.sampled_from(["{}:{}-{}", "{}-{}-{}", "{}_{}_{}", "{}:{:,}-{:,}"])
intervals = st.tuples(contigs, st.integers(0, 2**32), st.integers(1, 10**5)).map(lambda x: (x[0], x[1], x[1] + x[2]))


def var(names, **columns):
    return pd.DataFrame(columns, index=pd.Index(names))


@seeded
@given(st.lists(st.tuples(spellings, intervals), min_size=1, max_size=5))
def test_any_spelling_gives_the_interval_back_under_the_users_name(peaks):
    names = [spelling.format(*interval) for spelling, interval in peaks]
    located = locate_peaks(var(names))
    assert list(located.itertuples(index=False, name=None)) == [interval for _, interval in peaks]
    assert list(located.index) == names


@seeded
@given(
    intervals,
    st.sampled_from([("chrom", "start", "end"), ("Chromosome", "Start", "End"), ("seqnames", "start", "end")]),
)
def test_columns_locate_peaks_whatever_their_names(interval, columns):
    table = var(["chr9:1-2"], **{column: [value] for column, value in zip(columns, interval, strict=True)})
    assert tuple(locate_peaks(table).iloc[0]) == interval


@seeded
@given(st.text(max_size=20))
def test_any_text_is_a_valid_interval_or_an_input_error(name):
    try:
        peak = locate_peaks(var([name])).iloc[0]
    except InputError as error:
        message = str(error)
    else:
        assert 0 <= peak["start"] < peak["end"]
        return
    assert "chr1:100-600" in message


def test_columns_may_be_numbers_of_any_type():
    table = var(["a"], chr=[7], start=np.array([1e8], float), end=pd.Categorical(["100000500"]))
    assert tuple(locate_peaks(table).iloc[0]) == ("7", 100_000_000, 100_000_500)


@pytest.mark.parametrize("name", ["ACTB", "chr1:600-100", "chr1:5-5", "chr1:100", "chr1:100-600-1"])
def test_the_unreadable_name_is_shown(name):
    with pytest.raises(InputError, match=f"1 of 2 features, such as '{name}'"):
        locate_peaks(var(["chr1:1-2", name]))


def test_ucsc_and_ensembl_contigs_match():
    assert [contig_key(name) for name in ("chr1", "Chr2", "chrM")] == [contig_key(name) for name in ("1", "2", "MT")]
    assert contig_key("chr1") != contig_key("chr11")
