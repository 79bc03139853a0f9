"""Query builders: a part of a `ModelSpec` in, a `Select` out. Nothing here sees a connection.

    interactions -> statistics -> weights -> similarity -> scoring -> predictions, ranking

In the formulas, x and z are the two ids that are compared, and y is the axis that is summed over.
"""
