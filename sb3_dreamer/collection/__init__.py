"""From env steps to replay rows."""
