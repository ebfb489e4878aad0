@echo off
rem Runs `mpg` from this checkout, installing it on first use: .\run demo
rem PYTHON names an interpreter. The default is the newest supported one that the `py` launcher
rem finds, or else `python`.
setlocal DisableDelayedExpansion
set "root=%~dp0"
set "scripts=%root%.venv\Scripts"

fc /b "%root%pyproject.toml" "%root%.venv\installed-app" >nul 2>&1 && goto run
if exist "%scripts%\pip.exe" goto install

set "interpreter="
if defined PYTHON set interpreter="%PYTHON%"
for %%v in (3.14 3.13 3.12 3.11) do if not defined interpreter (
  py -%%v --version <nul >nul 2>&1 && set "interpreter=py -%%v"
)
if not defined interpreter set "interpreter=python"
rem `call` returns from an interpreter that is itself a batch file, as pyenv's is.
call %interpreter% --version >nul 2>&1 || goto no_python
call %interpreter% "%root%packaging\check_platform.py" || exit /b 1
call %interpreter% -m venv "%root%.venv" || exit /b 1

:install
echo Installing the Python packages into .venv. This takes a few minutes, once. 1>&2
set PIP_DISABLE_PIP_VERSION_CHECK=1
"%scripts%\python.exe" -m pip install --quiet torch==2.13.0 || exit /b 1
"%scripts%\python.exe" -m pip install --quiet --editable "%root%." || exit /b 1
rem One tiny run, so that the first real one does not wait for numba to compile.
"%scripts%\mpg.exe" demo --points 5000 --effort preview --overwrite --out "%root%.venv\first-run" >nul || exit /b 1
rem Without a network, the Object tool downloads these weights on first use instead.
"%scripts%\python.exe" -c "from mpg.imaging import weights; weights.fetch_weights(model=weights.SAM2)" 2>nul
copy /y /b "%root%pyproject.toml" "%root%.venv\installed-app" >nul

:run
"%scripts%\mpg.exe" %*
exit /b %errorlevel%

:no_python
echo No Python was found. Install Python 3.11 to 3.14 from python.org, or set PYTHON to its path. 1>&2
exit /b 1
