"""Python calls on the client's side: the executor, contexts and the joblib backend."""
