"""Using a trained policy: acting, evaluating and exporting."""
