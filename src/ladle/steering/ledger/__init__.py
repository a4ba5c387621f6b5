"""The ledger: its public class, its arrays, its file and its kernel."""
