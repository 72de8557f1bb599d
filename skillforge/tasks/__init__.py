"""One benchmark a file. Each loads its own libraries, and only when it is asked for."""
