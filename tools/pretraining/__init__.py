"""Makes the forecaster's packaged network from simulated series."""
