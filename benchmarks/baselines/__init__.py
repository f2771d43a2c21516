"""The scripts that the product is measured against.

They use the product's own networks, optimizers, memory layout and scoring, so that none of those
handicaps them. Their data pipelines, training steps and use of Ray are the usual ones.
"""
