"""An outline's layouts, ranked without compiling any."""
