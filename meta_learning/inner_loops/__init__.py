"""The ways to adapt. `tensor2robot.meta_learning` exports them."""
