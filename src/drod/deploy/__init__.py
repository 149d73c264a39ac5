"""Planning tiers, and predicting, evaluating and exporting with a finished run, in float32."""
