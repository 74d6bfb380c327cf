"""What a recorded run says about a policy."""
