"""The ways to turn demonstrations into a policy. `tensor2robot.meta_learning` exports them."""
