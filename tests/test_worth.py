"""The order of eviction for models and engines together."""

from hypothesis import given
from hypothesis import strategies as st

from modelfs.cache.worth import ABANDONED, Facts, order

NOW = 1.8e9
GB, HOUR = 10**9, 3600

times = st.integers(-HOUR * 1000, 2 * ABANDONED * 1000).map(lambda ms: NOW - ms / 1000)
sizes = st.integers(0, 1000 * GB)
anything = st.builds(Facts, times, sizes, st.floats(0, 1e6))


def ordered(items):
    return order(iter(items), NOW, lambda facts: facts)


@given(st.lists(st.tuples(times, sizes)), st.floats(1e3, 1e11))
def test_models_go_coldest_first(models, rate):
    items = [Facts(used, size, size / rate) for used, size in models]
    assert [each.last_used for each in ordered(items)] == sorted(used for used, _ in models)


@given(st.lists(anything))
def test_everything_is_listed_once_and_the_abandoned_go_first(items):
    result = ordered(items)
    assert sorted(result) == sorted(items)
    abandoned = [NOW - each.last_used >= ABANDONED for each in result]
    assert abandoned == sorted(abandoned, reverse=True)


def test_an_engine_outlasts_warmer_models_in_proportion_to_its_cost():
    model = Facts(NOW - HOUR, 10 * GB, 100)
    engine = Facts(NOW - 9 * HOUR, 10 * GB, 1000)
    colder = engine._replace(last_used=NOW - 11 * HOUR)
    quick = Facts(NOW - HOUR / 2, 10 * GB, 10)
    assert ordered([engine, model, colder, quick]) == [quick, colder, model, engine]
