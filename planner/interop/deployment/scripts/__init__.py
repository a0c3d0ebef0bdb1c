"""Prediction with an exported model. These modules are copied into it, and import no siteadapt."""
