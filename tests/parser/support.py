import pytest

from dmql.errors import Error, Script
from dmql.parser.parser import parse_script


def parse_all(text):
    return list(parse_script(Script(text)))


def parse_one(text):
    (statement,) = parse_all(text)
    return statement


def get_parse_error(text):
    with pytest.raises(Error) as raised:
        parse_all(text)
    return raised.value
