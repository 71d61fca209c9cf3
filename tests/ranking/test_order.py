import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from tipray.ranking.order import count_rows_before, sort_table

SCORES = st.sampled_from([0.0, -0.0, 1.0, 1 + 2**-52, -3.0, 5e-324]) | st.floats(-1e300, 1e300)
IDS = st.lists(st.text(max_size=3), min_size=1, unique=True) | st.lists(
    st.integers(-99, 99), min_size=1, unique=True
)


@given(IDS, st.data())
def test_rows_sort_by_score_then_gini_then_id(ids, data):
    rows = [
        {"id": row_id, "score": data.draw(SCORES), "gini": data.draw(st.sampled_from([0.1, 0.2]))}
        for row_id in ids
    ]
    sorted_table = sort_table(pa.Table.from_pylist(rows))
    assert sorted_table.to_pylist() == sorted(
        rows, key=lambda row: (-row["score"], -row["gini"], row["id"])
    )
    assert count_rows_before(sorted_table, sorted_table).tolist() == list(range(len(rows)))
