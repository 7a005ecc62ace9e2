"""The methods that the papers compare with: MTL-FEAT, GMTL-FEAT and MED."""
