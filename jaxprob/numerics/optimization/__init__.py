"""The steps of Newton's method, L-BFGS and a Krylov solver, on plain arrays."""
