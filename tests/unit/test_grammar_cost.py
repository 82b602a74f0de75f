import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.engines.vllm.driver.grammar_cost import compile_cost, most_optional_properties


def string(**keywords):
    return {"type": "string", **keywords}


@pytest.mark.parametrize(
    ("constraint", "states"),
    [
        ({"regex": r"\d{3}-\d{4}"}, 0),
        ({"regex": r"[a-z]+@\w+\.com"}, 2),
        ({"regex": r"\[.\]{9}"}, 1),
        ({"regex": r"[\](]{2,9}"}, 9),
        ({"regex": r"^([a-z ]{0,100}){0,50}$"}, 5000),
        ({"regex": ".{1000000}"}, 128),
        ({"grammar": "root ::= ([a-z] [0-9]){3}"}, 6),
        ({"json": {"anyOf": [string(maxLength=20), string(maxLength=20), string(minLength=5)]}}, 25),
        ({"structural_tag": json.dumps({"structures": [{"schema": string(pattern=".{7}")}]})}, 7),
        ({"choice": ["[a]{99}"]}, 0),
    ],
)
def test_cost(constraint, states):
    assert compile_cost(constraint) == states


def test_optional_properties_cost_more_together_than_apart():
    def group(count, **more):
        return {"properties": {f"p{number}": {} for number in range(count)}, **more}

    flat, nested = {"json": group(1000)}, {"json": {"prefixItems": [group(50)] * 20}}
    required = {"json": group(1000, required=[f"p{number}" for number in range(999)])}
    assert [most_optional_properties(each) for each in (flat, nested, required)] == [1000, 50, 1]
    assert compile_cost(flat) > 5 * compile_cost(nested) > 5 * compile_cost(required)


PATTERNS = st.text(r"[](){},.\19a", max_size=12)
KEYWORDS = st.sampled_from(["properties", "required", "pattern", "maxLength", "minLength"])
SCHEMAS = st.recursive(
    st.none() | st.integers() | PATTERNS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None)
@given(SCHEMAS, PATTERNS)
def test_a_malformed_constraint_is_left_for_vllm_to_refuse(schema, regex):
    assert compile_cost({"json": schema, "regex": regex}) >= 0
