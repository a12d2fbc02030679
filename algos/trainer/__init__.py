"""The one training loop. It knows no algorithm and no Sharder by name."""
