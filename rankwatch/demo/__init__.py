"""The zoo: small real jobs, each with one fault or none, and the means to run them."""
