"""Plans `image_to_column` and `column_to_image`.

Percentages in this package are of a copy's bandwidth, on an H100 in bfloat16.
"""
