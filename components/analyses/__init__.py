"""The field's open questions, as pure functions of stored samples and ledgers."""
