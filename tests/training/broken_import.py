raise RuntimeError("this module cannot even be imported")
