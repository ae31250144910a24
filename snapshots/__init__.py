"""What is in the bucket, and how a volume gets there and back."""
