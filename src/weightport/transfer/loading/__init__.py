"""The steps of `weightport.load`.

A `Supply` holds the source's tensors as they go through `renaming`, `layouts` and `bookkeeping`. Then `matching` pairs
them with the model's slots, or refuses with a message from `mismatches` or `squares`.

`layouts` finds the two conventions (`origins`) and the layers of each side (`sides`), and makes a `Derivation` of the
whole model from one `Translation` for each layer.
"""
