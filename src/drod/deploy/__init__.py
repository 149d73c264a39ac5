"""Using a finished run: predicting, scoring and exporting. No plugin is imported, and all is float32."""
