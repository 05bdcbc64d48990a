"""The grammar, shipped as the package `dmql.grammar`."""
