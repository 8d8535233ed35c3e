import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial.distance import pdist

from fedprompt.strategies.capt.clustering import jensen_shannon

COUNTS = arrays(int, st.tuples(st.integers(1, 7), st.integers(2, 6)), elements=st.integers(0, 9))


@given(COUNTS.filter(lambda counts: counts.sum(1).all()))
def test_the_divergence_is_scipys(counts):
    shares = counts / counts.sum(1, keepdims=True)
    expected = np.nan_to_num(pdist(shares, "jensenshannon")) ** 2
    np.testing.assert_allclose(jensen_shannon(shares), expected, atol=1e-10)
