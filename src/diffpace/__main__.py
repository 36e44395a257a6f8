from diffpace.cli import main

main()
