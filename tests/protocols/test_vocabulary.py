from edgespec_protocols.vocabulary import first_difference, vocabulary_digest


def test_padding_leaves_the_digest_alone_and_all_else_changes_it():
    assert vocabulary_digest([b"a", b"b"]) == vocabulary_digest([b"a", b"b", b"", b""])
    tables = [[b"a", b"b"], [b"b", b"a"], [b"ab"], [b"a", b"", b"b"]]
    assert len(set(map(vocabulary_digest, tables))) == len(tables)


def test_only_an_id_with_two_meanings_spoils_a_pair():
    assert first_difference([b"a", b""], [b"a", b"<tool>", b"<think>"]) is None
    difference = first_difference([b"a", b"b", b"c"], [b"a", b"c", b"b"])
    assert difference == "token 1 is 'b' to the draft model and 'c' to the target"
