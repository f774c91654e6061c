"""Leaving out the padding that a call's `attention_mask` does not describe.

A model may mask a second text, make its own mask from `ids == 0`, or be given lengths. Its
attention then shows the padding, whatever the arguments are called:

1. `real_keys` reads from each mask of an observed call how many keys of each row are real.
2. `length_rules` finds the argument that gives those lengths. Later calls need only that argument,
   which `sources` reads.
3. `key_sequences`, `query_sequences` and `weight_sequences` work out which sequence each matmul ran
   on, and `sequence_rates` prices the matmul on that sequence's real positions.

`joint_attention` finds a padded text that shares its rows with an image.

`memory` keeps what has been learned of a model. If no argument gives the lengths, the observed
calls are priced on what their masks show, and the other calls are estimated from them.

`separate_heads` carries a call's padding over to a head that the job calls on its hidden states.

A *sequence* here is all the rows of one input that attention runs over, such as a retriever's
queries or its documents. A *source* is an argument that gives the lengths of those rows.
"""
