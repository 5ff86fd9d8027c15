def train(config): ...


raise RuntimeError("this module cannot even be imported")
