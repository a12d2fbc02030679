"""The one training loop. It knows no algorithm and no layout by name."""
