from nbfallback.cli import main

raise SystemExit(main())
