from jaxedge.cli import main

main()
