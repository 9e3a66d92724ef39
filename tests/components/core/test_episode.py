from rlscale.components.core.episode import Episode


def test_turns_are_appended_and_only_the_models_own_are_scored():
    first = Episode([1, 2]).with_sampled([3, 4], [-0.1, -0.2], "length")
    whole = (
        first.with_forced([5]).with_sampled([6], [-0.3], "length").with_forced([7]).with_sampled([0], [-0.4], "stop")
    )
    assert (whole.inputs, whole.scored, whole.text_tokens) == ([1, 2, 3, 4, 5, 6, 7], [0, 1, 3, 5], [3, 4, 5, 6, 7])
    assert (whole.logprobs, first.completion) == ([-0.1, -0.2, -0.3, -0.4], [3, 4])
