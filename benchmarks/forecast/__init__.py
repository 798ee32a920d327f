"""What forecasting steps gains and costs, beside EasyCache and simply fewer steps."""
