import itertools

from hypothesis import strategies as st

json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.text(max_size=20),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3)
    ),
    max_leaves=8,
)


def split(data):
    """The ways in which a network could deliver `data`."""
    cuts = st.sets(st.integers(0, len(data)), max_size=20).map(
        lambda some: sorted({0, *some, len(data)})
    )
    return cuts.map(lambda at: [data[start:end] for start, end in itertools.pairwise(at)])
