from kinetrope.cli import main

main()
