"""Workers and learners as Ray actors. It knows the loop's contracts, and no domain."""
