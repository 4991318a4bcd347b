"""What every op is made of: argument checks, dispatch, launch plans and check cases."""
