"""What ZeRO sends between ranks: buckets, their codes, and the checks that they carry."""
