"""The default estimators on real tables that nobody chose."""
