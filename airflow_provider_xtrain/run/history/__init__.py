"""What a job records beside its journal: metrics, its log, and where its time went."""
