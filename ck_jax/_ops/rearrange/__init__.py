"""`image_to_column` and `column_to_image`."""
